"""Average precision, and the Keras callback that reports it."""
