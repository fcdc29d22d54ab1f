"""An expensive value, such as a model, that is created once per process."""

import threading
import uuid
import weakref
from collections.abc import Callable

_instances: weakref.WeakValueDictionary[str, PerProcess] = weakref.WeakValueDictionary()
_instances_lock = threading.Lock()


class PerProcess[T]:
    """Calls `factory` on first use. Only the factory is pickled, and copies share the value.

    Args:
        factory: A picklable function that creates the value.
        instance_id: Identifies the copies. Only unpickling sets it.
    """

    def __init__(self, factory: Callable[[], T], instance_id: str | None = None) -> None:
        self._factory = factory
        self._instance_id = instance_id or uuid.uuid4().hex
        self._value: T | None = None
        self._lock = threading.Lock()
        _instances[self._instance_id] = self

    def get_value(self) -> T:
        """Returns the value, and creates it if this process has not done so."""
        with self._lock:
            if self._value is None:
                self._value = self._factory()
            return self._value

    def __reduce__(self) -> tuple[object, ...]:
        return _get_or_create_instance, (self._factory, self._instance_id)


def _get_or_create_instance[T](factory: Callable[[], T], instance_id: str) -> PerProcess[T]:
    with _instances_lock:
        return _instances.get(instance_id) or PerProcess(factory, instance_id)
