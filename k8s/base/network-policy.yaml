# The workers' connections to each other have no token, so nothing outside the namespace may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: distrec
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector: {}
    # KubeRay asks the head how its job stands.
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports:
        - {port: 8265, protocol: TCP}
  egress:
    - to:
        - namespaceSelector: {}
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
    # S3 and the API server; but not the node's metadata, which would hand out the node's own credentials.
    - to:
        - ipBlock: {cidr: 0.0.0.0/0, except: [169.254.0.0/16]}
