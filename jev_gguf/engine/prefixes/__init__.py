"""The prefix tree of prompts, and the policy for which prefixes are cached."""
