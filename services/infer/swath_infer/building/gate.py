from swath_infer.manifest import Accuracy, Variant


class Gate:
    def __init__(self, *a):
        pass

    def choose(self, folder, e):
        return Variant(), Accuracy(float32_error=e, decision="float32 was asked for")
