from contextlib import contextmanager


class AutoTuner:
    tuning, buckets, tactics = False, None, {}

    @staticmethod
    def get():
        return _TUNER

    def choose_one(self, operation, tokens):
        """A call that misses the tuned batch size fails here, where the library would quietly run a slow default."""
        assert self.buckets == (tokens,)
        if self.tuning:
            self.tactics[operation, tokens] = len(operation) + tokens
        return None, self.tactics[operation, tokens]


_TUNER = AutoTuner()


@contextmanager
def autotune(tune_mode, tuning_buckets):
    before, (_TUNER.tuning, _TUNER.buckets) = (_TUNER.tuning, _TUNER.buckets), (tune_mode, tuning_buckets)
    yield
    _TUNER.tuning, _TUNER.buckets = before
