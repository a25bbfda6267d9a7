# Two replicas that start with a blank head, and a learner that grows it from their traffic.
# Put your image in the place of sgl-eagle3:0.1.0, and your model in TARGET. Then:
#   openssl rand -hex 32 | tr -d '\n' | kubectl create secret generic eagle3 --from-file=key=/dev/stdin
#   kubectl apply -f deploy/kubernetes.yaml
# The key guards the admin routes. Anyone who reaches the Service `llm` can generate.

apiVersion: v1
kind: Service
metadata:
  name: llm
spec:
  selector: {app: eagle3-server}
  ports: [{name: http, port: 30000, targetPort: http}]
---
# Gives each replica a name, since the learner must reach every one.
apiVersion: v1
kind: Service
metadata:
  name: replicas
spec:
  clusterIP: None
  selector: {app: eagle3-server}
  ports: [{name: http, port: 30000, targetPort: http}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: server
spec:
  replicas: 2  # the learner lists them
  serviceName: replicas
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: eagle3-server}
  template:
    metadata:
      labels: {app: eagle3-server}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # a Service called sglang would set SGLANG_PORT
      terminationGracePeriodSeconds: 120  # SGLang finishes its requests first
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: blank-head
          image: &image sgl-eagle3:0.1.0
          # After a node's restart this runs again, and finds the head there.
          command: [sh, -c, 'test -d /head/blank || sgl-eagle3 init "$TARGET" --out /head/blank']
          env:
            - &target {name: TARGET, value: Qwen/Qwen3-8B}  # a gated one needs HF_TOKEN too
          resources:
            requests: {cpu: 1, memory: 8Gi}
            limits: {memory: 8Gi}
          securityContext: &confined
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts: &mounts
            - {name: home, mountPath: /home/sglang}
            - {name: head, mountPath: /head}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      containers:
        - name: sglang
          image: *image
          command: [python3, -m, sglang.launch_server]
          args:
            - --model-path=$(TARGET)
            - --host=0.0.0.0
            - --port=30000
            - --enable-metrics
            - --speculative-algorithm=EAGLE3
            - --speculative-draft-model-path=/head/blank
            - --eagle3-lookup=on
            - --eagle3-governor=on
            - --eagle3-record=memory
          env:
            - *target
            - name: SGLANG_ADMIN_API_KEY
              valueFrom:
                secretKeyRef: {name: eagle3, key: key}
          ports: [{name: http, containerPort: 30000}]
          startupProbe:  # half an hour to download, load and capture graphs
            httpGet: {path: /ready, port: http}
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /ready, port: http}
            timeoutSeconds: 5
          livenessProbe:  # waits up to 20 seconds for a token
            httpGet: {path: /health, port: http}
            periodSeconds: 30
            timeoutSeconds: 25
            failureThreshold: 4
          lifecycle:
            preStop:  # until the Service has stopped sending requests
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: 4, memory: 48Gi}
            limits: {memory: 48Gi, nvidia.com/gpu: 1}
          securityContext: *confined
          volumeMounts: *mounts
      volumes:
        - {name: head, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
  volumeClaimTemplates:
    - metadata:
        name: home  # the model and the compiled kernels
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 64Gi}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: learner
spec:
  replicas: 1
  serviceName: learner
  selector:
    matchLabels: {app: eagle3-learner}
  template:
    metadata:
      labels: {app: eagle3-learner}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch  # else each start opens the heads to the group
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: learn
          image: sgl-eagle3:0.1.0
          command: [sgl-eagle3, learn]
          args:
            - server-0.replicas:30000
            - server-1.replicas:30000
            - --watch
            - --out=/home/sglang/heads
            - --disk-gib=0  # hidden states stay in memory, as the recording does
            - --device=cuda  # a CPU is slow for a head of this size
          env:
            - name: SGLANG_ADMIN_API_KEY
              valueFrom:
                secretKeyRef: {name: eagle3, key: key}
          resources:
            requests: {cpu: 4, memory: 32Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: 1}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: home, mountPath: /home/sglang}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: home  # the learned heads, which nothing else keeps
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 64Gi}
