# Two machines of four GPUs. Kubeflow sets TF_CONFIG and restarts a pod that stops.
apiVersion: kubeflow.org/v1
kind: TFJob
metadata:
  name: kdet
spec:
  tfReplicaSpecs:
    Worker:
      replicas: 2
      restartPolicy: OnFailure
      template:
        spec:
          terminationGracePeriodSeconds: 120  # to upload a checkpoint
          containers:
            - name: tensorflow
              image: YOUR_IMAGE  # with kdet[cuda,gcs] installed
              command: [kdet, train, --model, retinanet, --resume]
              args: [--data, "gs://BUCKET/dataset", --out, "gs://BUCKET/runs/retinanet"]
              resources:
                limits:
                  nvidia.com/gpu: 4
