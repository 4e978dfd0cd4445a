"""From the models and the nodes to a plan that Ray can always place."""
