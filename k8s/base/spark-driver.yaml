# Spark's driver makes its executors, and clears up after them. The Ray pods need no account.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: distrec-spark
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: distrec-spark
rules:
  - apiGroups: [""]
    resources: [pods, configmaps]
    verbs: [create, get, list, watch, patch, update, delete, deletecollection]
  - apiGroups: [""]
    resources: [services, persistentvolumeclaims]
    verbs: [list, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: distrec-spark
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: distrec-spark}
subjects:
  - {kind: ServiceAccount, name: distrec-spark}
