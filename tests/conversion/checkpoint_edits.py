"""Each function returns a callback that modifies an `EditableCheckpoint`."""


def set_config(**values):
    return lambda source: source.edit_json("config.json", lambda content: content.update(values))


def set_text_config(**values):
    return lambda source: source.edit_json("config.json", lambda content: content["text_config"].update(values))


def add_tensor(name, dtype, shape, data):
    return lambda source: source.edit_tensors(lambda tensors: tensors.update({name: (dtype, shape, data)}))


def write_file(name, data):
    return lambda source: (source.directory / name).write_bytes(data)


def remove_file(name):
    return lambda source: (source.directory / name).unlink()


def rename_tensors(old, new):
    def replace_names(tensors):
        for name in list(tensors):
            tensors[name.replace(old, new)] = tensors.pop(name)

    return lambda source: source.edit_tensors(replace_names)
