"""What the driver, the supervisors and the workers say to each other, and how it travels."""


class Message:
    """The base of all that can be sent. Each is a frozen dataclass that `codec` can write."""
