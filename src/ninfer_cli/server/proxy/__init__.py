"""What the routers of replicas and of models share: their upstream servers, and relaying responses from those."""
