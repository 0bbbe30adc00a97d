"""A project with a `--prepare` command, which counts how often that runs."""

WORK = """
open('runs', 'a').write('x')
os.makedirs(out := os.environ['LAUNCH_PREPARE_DIR'] + '/shards', exist_ok=True)
open(out + '/0.bin', 'w').write(os.urandom(8).hex())
"""

# Work for a `Project` whose folder is cache/out.
MAPS = """
import datasets, helper
def clean(row):
    unwanted = open("stopwords").read().split()
    return {"text": " ".join(word for word in row["text"].split() if word not in unwanted) + helper.END}
rows = datasets.load_dataset("text", data_files="cache/corpus/*.txt", split="train").map(clean, num_proc=2)
def generate(): yield {"text": open("stopwords").read()}
made = datasets.Dataset.from_generator(generate)
open("cache/out/text", "w").write(json.dumps([*rows["text"], *made["text"]]))
"""


class Project:
    """`mk.py` writes a shard, and then does `work`. `said` is what launch printed at the last `redone`."""

    def __init__(self, place, command="mk.py", *options, folder="c", work="", env=None):
        self.place, self.words = place, ("--prepare", command, "--prepare-dir", folder, *options)
        self.env = env or {}
        place.script(WORK + work, "mk.py")
        place.write("runs", "")

    def start(self, *more, env=None, **options):
        return self.place.start("--prepare-only", *self.words, *more, env=self.env | (env or {}), **options)

    def redone(self, *more, **options):
        before = (self.place / "runs").read_text()
        self.said = self.start(*more, **options).ends().err
        worked = (self.place / "runs").read_text() != before
        assert ("up to date" in self.said) != worked, self.said
        return worked

    def is_skipped(self, *more, **options):
        assert not self.redone(*more, **options), self.said
        return True

    def is_redone_since(self, reason, *more, **options):
        assert self.redone(*more, **options), self.said
        assert f"is redone, since {reason}" in self.said
        return True

    def edit(self, name):
        with open(self.place / name, "a") as file:
            file.write("\n# edited\n")

    def notices(self, name):
        self.edit(name)
        return self.is_redone_since(f"{name} changed")
