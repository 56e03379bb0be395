apiVersion: v1
kind: Namespace
metadata:
  name: distrec
  labels:
    pod-security.kubernetes.io/enforce: restricted
