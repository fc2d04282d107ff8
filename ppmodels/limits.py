"""The largest problems that a fit takes on. Nothing heavy is imported, so a file reader can ask."""

MAX_ROWS = 10_000_000
MAX_COLUMNS = 10_000
MAX_VALUES = 1_000_000_000  # that a fit reads in blocks: 4 GB in float32
MAX_HELD_VALUES = 100_000_000  # that are copied in memory: 800 MB in float64
MAX_CLASSES = 1_000
MAX_WEIGHTS = 200_000  # a committee's 1,024 draws then take 1.6 GB
MAX_STEPS = 100_000
MAX_TEXT = 2_000_000_000  # characters in a training file, once it is unpacked
MAX_WORKBOOK = 500_000_000  # bytes, likewise

_BY_MINIBATCHES = (
    "An estimator in Python takes more: it fits by minibatches, and X may be a memory map, from "
    "numpy.load(path, mmap_mode='r')."
)


def check_array(rows: int, values: int) -> None:
    """Refuse training rows that are too many, with so many values in each."""
    if rows > MAX_ROWS:
        raise ValueError(
            f"There are {rows:,} rows, and the limit is {MAX_ROWS:,}, even by minibatches from a "
            "memory map. Fit to a random sample of them."
        )
    if rows * values > MAX_VALUES:
        raise ValueError(
            f"{rows:,} rows of {values:,} are {rows * values:,} values, and the limit is "
            f"{MAX_VALUES:,}, even by minibatches from a memory map. Fit to a random sample of the "
            "rows, or to fewer values in each."
        )


def check_table(rows: int, columns: int) -> None:
    """Refuse a training table that is too large. Count the columns after any one-hot encoding."""
    if columns > MAX_COLUMNS:
        raise ValueError(
            f"There are {columns:,} columns, and the limit is {MAX_COLUMNS:,}. Reduce them first, "
            "with scikit-learn's SelectKBest or PCA, or with the frozen layers of a pp.Module."
        )
    check_array(rows, columns)


def check_held(rows: int, values: int) -> None:
    """Refuse rows that are too many to hold in memory, as a training file or a comparison does."""
    if rows * values > MAX_HELD_VALUES:
        raise ValueError(
            f"{rows:,} rows of {values:,} are {rows * values:,} values, and the limit for a file "
            f"or a comparison is {MAX_HELD_VALUES:,}. Take a random sample of the rows. "
            f"{_BY_MINIBATCHES}"
        )


def check_file(rows: int, columns: int) -> None:
    """Refuse a training file that is too large."""
    check_table(rows, columns)
    check_held(rows, columns)


def check_sequences(rows: int, steps: int, channels: int) -> None:
    """Refuse sequences that are too many or too long, each being padded to the longest's steps."""
    check_table(rows, channels)
    if steps > MAX_STEPS:
        raise ValueError(
            f"The longest sequence has {steps:,} steps, and the limit is {MAX_STEPS:,}. Cut the "
            "long sequences into windows, or average neighbouring steps."
        )
    if (values := rows * steps * channels) > MAX_HELD_VALUES:
        raise ValueError(
            f"{rows:,} sequences, padded to the longest one's {steps:,} steps of {channels:,} "
            f"channels, are {values:,} values, and the limit is {MAX_HELD_VALUES:,}. Cut the "
            "longest sequences into windows, or pass fewer sequences at a time."
        )


def check_unpacked(size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(
            f"It unpacks to more than {limit // 10**6:,} MB, which is the limit. Save the rows and "
            "columns that you need as Parquet."
        )


def check_classes(classes: int) -> None:
    if classes > MAX_CLASSES:
        raise ValueError(
            f"The target has {classes:,} classes, and the limit is {MAX_CLASSES:,}. If it is a "
            "quantity, use regression; otherwise merge the rare classes."
        )


def check_weights(weights: int) -> None:
    """`weights` may count only some of the model's."""
    if weights > MAX_WEIGHTS:
        raise ValueError(
            f"The model has at least {weights:,} weights, and the limit is {MAX_WEIGHTS:,}. Use "
            "fewer hidden units, components, states or columns. In a pp.Module, frozen layers do "
            "not count: train the network in PyTorch, and call requires_grad_(False) on all but "
            "its last layers."
        )
