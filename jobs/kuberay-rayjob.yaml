# A run on Kubernetes, with the KubeRay operator: kubectl apply -f jobs/kuberay-rayjob.yaml
#
# Build an image from rayproject/ray:2.61.0-py311-gpu with this project installed and its folder as the working
# directory, and name it below. The secret `orchestrator` holds HF_TOKEN and the AWS keys; only the head needs it.
# Applying this again, or a retry after the head was lost, carries the run on from its last checkpoint.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: orchestrator
  namespace: default
spec:
  entrypoint: >-
    python -m orchestrator train jobs/sd15-lora.yaml
    data.path=s3://bucket/photos output=s3://bucket/runs/fox
    train.batch_size=32 'resources.workers=[1,8]' resources.gpus_per_worker=1
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "300"
      PYTHONUNBUFFERED: "1"
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: 2.61.0
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
    headGroupSpec:
      serviceType: ClusterIP  # the dashboard runs any job that it is sent
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: ray-head
              image: &image orchestrator:latest
              env:
                # The run reads this RayCluster to learn which nodes it may ask for.
                - name: RAY_CLUSTER_NAME
                  valueFrom:
                    fieldRef: {fieldPath: "metadata.labels['ray.io/cluster']"}
              envFrom:
                - secretRef: {name: orchestrator, optional: true}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: decoders
        replicas: 0
        minReplicas: 0
        maxReplicas: 10
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            containers:
              - name: ray-worker
                image: *image
                resources:
                  requests: {cpu: "8", memory: 16Gi}
                  limits: {cpu: "8", memory: 16Gi}
      - groupName: trainers
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            terminationGracePeriodSeconds: 120
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: *image
                resources:
                  requests: {cpu: "6", memory: 48Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "6", memory: 48Gi, nvidia.com/gpu: "1"}
                lifecycle:
                  # An eviction gives notice, on which the run takes a checkpoint and leaves the node.
                  preStop:
                    exec:
                      command:
                        - bash
                        - -lc
                        - >-
                          ray drain-node --address="$RAY_ADDRESS" --reason=DRAIN_NODE_REASON_PREEMPTION
                          --reason-message=evicted --deadline-remaining-seconds=110 && sleep 110
