"""Everything that an explorer holds: a stack of workspaces, and the directories that it may use."""

import threading
from pathlib import Path

from somscape._base.errors import InputError
from somscape.explorer.loading import LoadedData
from somscape.explorer.path_sandbox import ATLAS_SUFFIX, PathSandbox
from somscape.explorer.settings import Style
from somscape.explorer.workspace import Workspace


class Session:
    """The state behind all clients of one explorer. Only one thread may use it at a time.

    Attributes
    ----------
    workspaces : the first data, and then any files or sub-maps that were opened from it.
    cancellation : set from any thread to stop the export or the opening that is running.
    workspace_version : the `version` at which the current workspace was first shown.
    """

    def __init__(self, loaded: LoadedData, sandbox: PathSandbox) -> None:
        self.sandbox, self.cancellation = sandbox, threading.Event()
        self.workspaces = [self._create_workspace(loaded, Style())]
        self._version_key: object = None
        self._version = self.workspace_version = 0

    @property
    def workspace(self) -> Workspace:
        return self.workspaces[-1]

    @property
    def version(self) -> int:
        """A counter that increases whenever indices of groups or legend entries change meaning."""
        style = self.workspace.style
        key = self.workspace.groups, style.by, style.column, style.categorical
        if key != self._version_key:
            self._version_key, self._version = key, self._version + 1
        return self._version

    def _create_workspace(self, loaded: LoadedData, style: Style) -> Workspace:
        directory = self.sandbox.output_directory if loaded.files else None
        return Workspace(loaded, style, loaded.results.directory if loaded.results else directory)

    def open_workspace(self, loaded: LoadedData, depth: int) -> str:
        """Show `loaded` above the first `depth` workspaces. On failure nothing changes.

        Returns a notice that says where the edits of the closed workspaces are, if they have any.
        """
        self.workspace.pause_training()
        self.workspace.autosave()
        workspace = self._create_workspace(loaded, self.workspace.style)
        self.check_cancellation()
        return self._set_workspaces([*self.workspaces[:depth], workspace])

    def close_workspace(self) -> str:
        """Go back to the previous workspace. Return a notice like that of `open_workspace`."""
        if len(self.workspaces) == 1:
            raise InputError("There is no earlier map to go back to.")
        return self._set_workspaces(self.workspaces[:-1])

    def _set_workspaces(self, workspaces: list[Workspace]) -> str:
        closed = [workspace for workspace in self.workspaces if workspace not in workspaces]
        paths = list(map(str, self.save_unexported(closed)))
        self.workspaces = workspaces
        self.workspace_version = self.version
        return f"Your earlier edits are saved as {', '.join(paths)}." if paths else ""

    def check_cancellation(self) -> None:
        if self.cancellation.is_set():
            raise InputError("Cancelled. Nothing was changed.")

    def save_atlas(self, workspace: Workspace, name: str) -> Path:
        """Write a workspace's atlas as a new file in the output directory."""
        workspace.pause_training()
        with self.sandbox.create_file(name) as temporary_path:
            workspace.edit.to_atlas().save(temporary_path)
            self.check_cancellation()
        workspace.exported = workspace.edit
        return self.sandbox.output_directory / name

    def save_unexported(self, workspaces: list[Workspace]) -> list[Path]:
        """Export the atlas of each workspace that was edited since it was opened or exported."""
        paths = []
        for workspace in workspaces:
            workspace.pause_training()
            workspace.autosave()
            if workspace.is_edited and workspace.edit is not workspace.restored:
                name = self.sandbox.find_free_name("edited", ATLAS_SUFFIX)
                paths.append(self.save_atlas(workspace, name))
        return paths
