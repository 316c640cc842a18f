"""Template-defined formats: a format file, a decision_config.json, or llama.cpp's decision keys in a GGUF.

Each is parsed into a `FormatDefinition`, which `TemplateFormat` implements.
"""
