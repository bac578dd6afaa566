"""Sets Django up in a child as it is in the worker."""

import contextlib
import os
import pickle
from typing import Any, NamedTuple

from dtpg.worker import django_connections


class DjangoSetup(NamedTuple):
    """The worker's Django settings."""

    module: str | None
    configured: dict[str, bytes]
    """Without a module, each that was given to `settings.configure`, pickled."""
    database_names: dict[str, Any]
    """A test runner changes them, and a child must not write to the real databases then."""

    def before_imports(self) -> None:
        """Models can be imported only afterwards."""
        if self.module is not None:
            import django  # type: ignore[import-untyped]

            os.environ["DJANGO_SETTINGS_MODULE"] = self.module
            django.setup()

    def after_imports(self) -> None:
        """Django refuses a second `configure`, so that of an imported module comes first."""
        import django
        from django.conf import settings  # type: ignore[import-untyped]

        if not settings.configured:
            settings.configure(**{name: pickle.loads(v) for name, v in self.configured.items()})
            django.setup()
        for alias in self.database_names.keys() & settings.DATABASES.keys():
            settings.DATABASES[alias]["NAME"] = self.database_names[alias]


def django_setup() -> DjangoSetup | None:
    if not django_connections.is_in_use():
        return None
    from django.conf import settings

    module, configured = settings.SETTINGS_MODULE, {}
    for name in dir(settings) if module is None else ():
        if name.isupper() and settings.is_overridden(name):
            # One that cannot be pickled is no obstacle where an import configures Django.
            with contextlib.suppress(Exception):
                configured[name] = pickle.dumps(getattr(settings, name))
    names = {alias: database.get("NAME", "") for alias, database in settings.DATABASES.items()}
    return DjangoSetup(module, configured, names)
