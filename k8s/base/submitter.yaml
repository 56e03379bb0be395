# All that `distrec submit`, `status`, `logs` and `stop` need. It cannot read Secrets through the API;
# but whoever may submit a job can have its pods use any Secret of the namespace.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: distrec-submitter
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: distrec-submitter
rules:
  - {apiGroups: [ray.io], resources: [rayjobs], verbs: [create, get, delete]}
  - {apiGroups: [sparkoperator.k8s.io], resources: [sparkapplications], verbs: [create, get, delete]}
  - {apiGroups: [""], resources: [configmaps], verbs: [create, deletecollection]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: distrec-submitter
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: distrec-submitter}
subjects:
  - {kind: ServiceAccount, name: distrec-submitter}
