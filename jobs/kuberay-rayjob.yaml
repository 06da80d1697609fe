# A run on Kubernetes, with the KubeRay operator, 1.6 or later: kubectl apply -f jobs/kuberay-rayjob.yaml
#
# Build and push the Dockerfile, and name the image below in place of REPLACE. GPU nodes need NVIDIA's driver 580 or
# later. The secret `orchestrator` holds HF_TOKEN and the AWS keys; only the head needs it.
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
    authOptions: {mode: token}  # Ray's head does not start without a token. KubeRay makes one, and gives it to each pod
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
              image: &image REPLACE-WITH-THE-IMAGE-OF-THE-DOCKERFILE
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
