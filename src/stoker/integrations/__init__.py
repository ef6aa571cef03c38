"""All that stoker knows of the trainers and libraries that call its loaders."""
