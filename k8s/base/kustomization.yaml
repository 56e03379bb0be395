apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: distrec
resources:
  - namespace.yaml
  - submitter.yaml
  - spark-driver.yaml
  - network-policy.yaml
