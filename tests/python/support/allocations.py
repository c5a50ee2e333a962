"""Stand-ins for the function that allocates a pass's outputs and scratch."""

from octavo.pytorch._bridge.native import allocate


def each_then(action):
    """It calls `action` on each new tensor."""

    def allocate_and_act(rooms, device):
        made = allocate(rooms, device)
        for tensor in made:
            action(tensor)
        return made

    return allocate_and_act


def poisoning():
    """Bytes of 0xFF are a NaN in every format."""
    return each_then(lambda tensor: tensor.untyped_storage().fill_(0xFF))
