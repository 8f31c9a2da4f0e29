# Only other daemons reach a daemon's port for holds. They must prove who they are all the same.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ckptd
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: ckptd}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: ckptd}
      ports:
        - {port: peers, protocol: TCP}
    # Add a `from` that selects your Prometheus.
    - ports:
        - {port: metrics, protocol: TCP}
