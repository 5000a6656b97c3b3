"""The tf.data pipeline from a dataset to a model's batches."""
