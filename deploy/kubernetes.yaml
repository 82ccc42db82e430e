# kubectl create secret generic triolet --from-literal=api-key=...
# kubectl apply -f deploy/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: triolet
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: triolet}
  template:
    metadata:
      labels: {app: triolet}
    spec:
      # The pause before SIGTERM, the drain, and time for the last error events.
      terminationGracePeriodSeconds: 135
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: triolet
          # Built from deploy/Dockerfile; put your registry in front. With no tag, pods that
          # start at different times could run different versions.
          image: triolet:0.1.0
          args: [HuggingFaceTB/SmolLM2-360M-Instruct, --shutdown-timeout, "120"]
          env:
            - name: TRIOLET_API_KEY
              valueFrom:
                secretKeyRef: {name: triolet, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            # Threads and the KV pool follow these. For a GPU, add nvidia.com/gpu: 1.
            limits: {cpu: "4", memory: 6Gi}
          # The port opens once the model has loaded; this allows 20 minutes.
          startupProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 240
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            # One slow answer must not move a busy pod's load onto the others. A pod that is
            # being deleted leaves the Service without waiting for this probe.
            failureThreshold: 3
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 3
          lifecycle:
            preStop:  # so that the Service stops sending before the server starts refusing
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: cache, mountPath: /home/triolet/.cache}
            - {name: shared-memory, mountPath: /dev/shm}  # for NCCL
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: shared-memory, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: Service
metadata:
  name: triolet
spec:
  selector: {app: triolet}
  ports:
    - {name: http, port: 80, targetPort: http}
