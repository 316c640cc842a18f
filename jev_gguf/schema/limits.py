"""Fixed request limits, set above realistic use. /v1/limits publishes them with the model's limits."""

MAX_BODY_BYTES = 64 * 2**20  # as sent, and again after decompression
BODY_READ_TIMEOUT_S = 30.0  # the longest gap between two chunks of a request body
MIN_UPLOAD_BYTES_PER_SECOND = 1024
MAX_DEPTH = 64  # JSON nesting in each of `state`, `instructions` and `criteria`
MAX_VALUES = 500_000  # JSON values, keys included
MAX_QUESTIONS = 1024
MAX_OPTIONS = 255  # per choice question
MAX_LEVELS = 10  # per score question
MAX_SCHEMA_DEPTH = 32  # JSON Schema nesting: a property, an array's items, a union branch and a $ref each add one
MAX_SCHEMA_VALUES = 20_000  # JSON Schema keywords and values, with every $ref expanded
MAX_SCHEMA_INTEGERS = 32  # values that an integer field's `minimum`, `maximum` and `multipleOf` allow
MAX_TOTAL_TOKENS = 262_144  # in all the prompts of a request
MAX_TEXT_CHARS = 16 * MAX_TOTAL_TOKENS  # 16 is four times the typical characters per token of natural text
MAX_PADDING_CHARS = 2**19  # a prompt's characters in excess of 16 per token, such as long runs of whitespace
MAX_DEBUG_CHARS = 2**25  # in the prompts that a request with `debug` returns

MAX_MEDIA = 256  # images and videos per request
MAX_FILE_BYTES = 64 * 2**20  # one file read from a path or a URL, and all the URLs of a request together
MAX_FETCH_S = 20.0
MAX_PIXELS = 120_000_000  # per image before resizing, which covers a 108-megapixel phone camera
MAX_REQUEST_PIXELS = 2**30  # decoded for one request: 512 frames of 1080p
MAX_ASPECT_RATIO = 200
MAX_FRAMES = 512  # listed or sampled per video
MAX_REQUEST_FRAMES = 8192  # in all the `frames` lists of a request
MAX_VIDEO_PIXELS = 8192 * 4352  # per frame of a video file
MAX_VIDEO_FILE_FRAMES = 1_000_000
MAX_VIDEO_DECODE_S = 30.0

# Memory limits for all in-flight requests together.
MAX_WAITING_BODY_BYTES = 2**28
MAX_WAITING_IMAGE_BYTES = 2**28  # resized images and their embeddings
