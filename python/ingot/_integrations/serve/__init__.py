"""`ingot serve`. Only `cluster` and `deployments` use Ray."""
