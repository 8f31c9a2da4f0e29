# Two pods that train together through their nodes' daemons. A pod that is evicted saves first, and the job resumes.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {batch.kubernetes.io/job-name: train}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 20
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      # Longer than torchrun's wait for the last save.
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
      enableServiceLinks: false
      # A hold has a copy on another node only if the job spans two.
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {batch.kubernetes.io/job-name: train}
      securityContext:
        runAsNonRoot: true
        # The daemon's group. With it, a trainer may run as any user.
        supplementalGroups: [10001]
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: await-daemon
          image: ckptd-trainer:local
          command: [sh, -c, "until ckptd status; do sleep 2; done"]
          securityContext: &confined
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts: &sockets
            # The folder and not the socket, which a restarted daemon makes anew.
            - {name: sockets, mountPath: /run/ckptd, readOnly: true}
      containers:
        - name: train
          image: ckptd-trainer:local
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=1
            - --node-rank=$(NODE_RANK)
            - --master-addr=train-0.train
            - --shutdown-timeout=100
            - /opt/train.py
          # Restores read the store directly.
          envFrom:
            - secretRef: {name: ckptd-store}
          env:
            - {name: CKPTD_ADDRESS, value: "unix:/run/ckptd/ckptd.sock"}
            - name: NODE_RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
          resources:
            requests: {cpu: "1", memory: 2Gi}
          securityContext: *confined
          volumeMounts: *sockets
      volumes:
        - name: sockets
          hostPath: {path: /run/ckptd, type: Directory}
