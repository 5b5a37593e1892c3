"""Facts about writing systems."""

# The code points of those without spaces: Thai and Lao, Myanmar, Khmer, kana, and Chinese characters.
UNSPACED_SCRIPTS = (
    (0x0E00, 0x0EFF), (0x1000, 0x109F), (0x1780, 0x17FF), (0x3040, 0x30FF), (0x3400, 0x9FFF), (0xF900, 0xFAFF),
)  # fmt: skip
