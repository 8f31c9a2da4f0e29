# A daemon on each node, which outlives the training pods and so serves their restarts from memory.
# Build deploy/Dockerfile, put your registry's name in each `image`, and create the store's settings:
#   kubectl create secret generic ckptd-store --from-literal=CKPTD_STORE=s3://BUCKET/PREFIX \
#     --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ckptd
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: ckptd}
  updateStrategy:
    # No surge: a second daemon at the same address would be refused.
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/name: ckptd}
    spec:
      # Longer than the drain.
      terminationGracePeriodSeconds: 90
      automountServiceAccountToken: false
      # A Service named ckptd would otherwise add CKPTD_* variables.
      enableServiceLinks: false
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      securityContext:
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The kubelet creates the host's folders for root.
        - name: own-folders
          image: ckptd:local
          command: [chown, "10001:10001", /run/ckptd, /scratch]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts: &folders
            - {name: sockets, mountPath: /run/ckptd}
            - {name: scratch, mountPath: /scratch}
      containers:
        - name: ckptd
          image: ckptd:local
          envFrom:
            - secretRef: {name: ckptd-store}
          env:
            - {name: CKPTD_BUDGET, value: 16GiB}
            - {name: CKPTD_DRAIN, value: 60s}
            - {name: CKPTD_GROUP, value: "10001"}
            - {name: CKPTD_METRICS, value: "0.0.0.0:9464"}
            - {name: CKPTD_INTERFACE, value: eth0}
            - {name: CKPTD_PORT, value: "9465"}
            - {name: CKPTD_SCRATCH, value: /scratch}
          ports:
            # Open only while a job of several nodes holds.
            - {name: peers, containerPort: 9465}
            - {name: metrics, containerPort: 9464}
          # Slots are charged to this container, and not to the trainers.
          resources:
            requests: {cpu: "2", memory: 18Gi}
            limits: {memory: 18Gi}
          # The kubelet's own gRPC probe cannot reach a Unix socket.
          readinessProbe: &probe
            exec:
              command: [ckptd, status]
            periodSeconds: 30
            timeoutSeconds: 15
          livenessProbe:
            <<: *probe
            initialDelaySeconds: 300
            failureThreshold: 5
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: *folders
      volumes:
        - name: sockets
          hostPath: {path: /run/ckptd, type: DirectoryOrCreate}
        # For holds that exceed the budget. Choose a fast disk of the node's own. An emptyDir would go with the pod.
        - name: scratch
          hostPath: {path: /var/cache/ckptd, type: DirectoryOrCreate}
