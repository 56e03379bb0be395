# The most that all jobs together may take. Change it to suit the cluster.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: distrec
spec:
  hard: {requests.cpu: "128", requests.memory: 512Gi, requests.nvidia.com/gpu: "0"}
