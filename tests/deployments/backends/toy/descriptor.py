from deployments.sizing.backend_descriptor import BackendDescriptor


class Toy(BackendDescriptor):
    loaders = {"generate": "generate"}

    def weights_bytes(self, spec, shape, share):
        return 0


DESCRIPTOR = Toy()
