"""Files of requests, and the worker in each ingress that answers them with spare capacity."""
