# A fleet on Kubernetes. It needs the KubeRay operator, a PostgreSQL, and the two secrets of docs/containers.md.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: warptune
spec:
  headGroupSpec:
    rayStartParams: {num-cpus: "0", num-gpus: "0", include-dashboard: "false"}
    template:
      spec:
        securityContext: {runAsNonRoot: true}
        containers:
          - name: head
            image: registry.example.com/warptune:0.2.0
            env:
              - {name: RAY_AUTH_MODE, value: token}
              - {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: warptune-ray, key: RAY_AUTH_TOKEN}}}
            ports: [{name: gcs-server, containerPort: 6379}]
            # KubeRay's own probes ask Ray's dashboard, which the image lacks.
            readinessProbe: {tcpSocket: {port: 6379}}
            livenessProbe: {tcpSocket: {port: 6379}, initialDelaySeconds: 60}
            resources:
              limits: {cpu: "2", memory: 4Gi}
  workerGroupSpecs:
    # Add a group for each GPU model, each with its nodeSelector.
    - groupName: gpu
      replicas: 2
      minReplicas: 0
      maxReplicas: 64
      rayStartParams: {node-manager-port: "6380", object-store-memory: "500000000"}
      template:
        spec:
          securityContext: {runAsNonRoot: true}
          tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
          containers:
            - name: node
              image: registry.example.com/warptune:0.2.0
              env:
                - {name: RAY_AUTH_MODE, value: token}
                - {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: warptune-ray, key: RAY_AUTH_TOKEN}}}
              readinessProbe: {tcpSocket: {port: 6380}}
              livenessProbe: {tcpSocket: {port: 6380}, initialDelaySeconds: 60}
              # Compiling takes most of a search's time, and uses every core.
              resources:
                limits: {cpu: "16", memory: 64Gi, nvidia.com/gpu: "1"}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: warptune-scheduler
spec:
  # One holds the database's lock, and the other takes over if it dies.
  replicas: 2
  selector:
    matchLabels: {app: warptune-scheduler}
  template:
    metadata:
      labels: {app: warptune-scheduler}
    spec:
      securityContext: {runAsNonRoot: true}
      containers:
        - name: scheduler
          image: registry.example.com/warptune:0.2.0
          # The scheduler must run on one of Ray's nodes, so the pod first becomes one.
          args:
            - sh
            - -c
            - >-
              ray start --address=warptune-head-svc:6379 --num-cpus=0 --num-gpus=0 --object-store-memory=100000000
              && exec warptune serve --ray=warptune-head-svc:6379
          env: [{name: RAY_AUTH_MODE, value: token}]
          envFrom: [{secretRef: {name: warptune}}, {secretRef: {name: warptune-ray}}]
          resources:
            limits: {cpu: "2", memory: 4Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: warptune-api
spec:
  replicas: 2
  selector:
    matchLabels: {app: warptune-api}
  template:
    metadata:
      labels: {app: warptune-api}
    spec:
      securityContext: {runAsNonRoot: true}
      containers:
        - name: api
          image: registry.example.com/warptune:0.2.0
          args: [warptune, serve, --host=0.0.0.0, --no-workers]
          envFrom: [{secretRef: {name: warptune}}]
          ports: [{name: http, containerPort: 8000}]
          readinessProbe: {httpGet: {path: /healthz, port: http}, timeoutSeconds: 5}
          resources:
            limits: {cpu: "2", memory: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: warptune
spec:
  selector: {app: warptune-api}
  ports: [{name: http, port: 8000, targetPort: http}]
