# Three pods of two GPUs each, for Kubernetes 1.31 or later. Name your image, put the config and the
# data on a claim called `train`, and then:
#
#     kubectl create secret generic train --from-file=secret=<(head -c 24 /dev/urandom | base64)
#     kubectl apply -f job.yaml
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  # Headless, so that pod 0 has the name train-0.train wherever it comes back.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  # Each pod gets JOB_COMPLETION_INDEX, which is its node rank.
  completionMode: Indexed
  completions: 3
  parallelism: 3
  # A failed pod is replaced, and joins again. If it is pod 0, the run resumes from its checkpoint.
  backoffLimit: 20
  podFailurePolicy:
    rules:
      # Evictions do not count towards the limit. When pod 0 is stopped, all exit 143.
      - action: Ignore
        onPodConditions: [{ type: DisruptionTarget }]
      - action: Ignore
        onExitCodes: { operator: In, values: [143] }
      # Bad input would only be refused again.
      - action: FailJob
        onExitCodes: { operator: In, values: [2] }
  # A pod that comes back after the run has finished would find nobody to join.
  successPolicy:
    rules:
      - succeededIndexes: "0"
  template:
    metadata:
      labels:
        app: train
    spec:
      subdomain: train
      restartPolicy: Never
      # The time to save in, after SIGTERM.
      terminationGracePeriodSeconds: 300
      containers:
        - name: trainer
          image: registry.example/trainer:1
          # Not through a shell, which would keep SIGTERM to itself.
          command: [trainer]
          args: [--config, /job/trainer.toml, --out, /job/run, --device, cuda, --ranks, "2"]
          env:
            # The same as `completions`.
            - name: TRAINER_NODES
              value: "3"
            - name: TRAINER_COORDINATOR
              value: train-0.train:29501
            - name: TRAINER_SECRET
              valueFrom:
                secretKeyRef: { name: train, key: secret }
          resources:
            limits:
              nvidia.com/gpu: 2
          volumeMounts:
            - { name: job, mountPath: /job }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        # ReadWriteMany, since every pod mounts it. Only pod 0 writes.
        - name: job
          persistentVolumeClaim: { claimName: train }
        # NCCL needs more than a container's 64 MB.
        - name: shm
          emptyDir: { medium: Memory }
