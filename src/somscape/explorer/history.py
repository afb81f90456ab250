"""Undo and redo over immutable states."""

from collections import deque

from somscape._base.errors import InputError

_MAX_STEPS = 200


class History[State]:
    """The current state, and the labeled steps before and after it."""

    def __init__(self, current: State) -> None:
        self.current = current
        self._undo_stack: deque[tuple[str, State]] = deque(maxlen=_MAX_STEPS)
        self._redo_stack: deque[tuple[str, State]] = deque()
        self._gesture: int | None = None

    def push(self, state: State, label: str, gesture: int | None = None) -> None:
        """Make `state` current. Consecutive pushes with one `gesture` id are a single step."""
        if gesture is None or gesture != self._gesture:
            self._undo_stack.append((label, self.current))
        self._redo_stack.clear()
        self.current, self._gesture = state, gesture

    def cancel_gesture(self, gesture: int) -> None:
        """Discard the last step, if `gesture` made it."""
        if gesture == self._gesture:
            self.current, self._gesture = self._undo_stack.pop()[1], None

    def undo(self) -> None:
        self._move_step(self._undo_stack, self._redo_stack, "undo")

    def redo(self) -> None:
        self._move_step(self._redo_stack, self._undo_stack, "redo")

    def _move_step(
        self, source: deque[tuple[str, State]], target: deque[tuple[str, State]], action: str
    ) -> None:
        if not source:
            raise InputError(f"There is nothing to {action}.")
        label, state = source.pop()
        target.append((label, self.current))
        self.current, self._gesture = state, None

    def get_labels(self) -> dict[str, str | None]:
        """Return the label of the step that each of `undo` and `redo` would act on."""
        stacks = {"undo": self._undo_stack, "redo": self._redo_stack}
        return {action: stack[-1][0] if stack else None for action, stack in stacks.items()}
