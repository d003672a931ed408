apiVersion: v2
name: casecast
description: Predicts the next event of a running business case, and who will perform it
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
