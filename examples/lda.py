"""Find the topics of SciPy's documentation, with one document for each public function."""

import argparse
import importlib
from pathlib import Path

import jax
from sklearn.feature_extraction.text import CountVectorizer

from jaxbayes.models import lda

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("out"), help="where the plot goes")
parser.add_argument("--quick", action="store_true", help="take fewer sweeps")
options = parser.parse_args()

texts = []
for name in ("stats", "signal", "linalg", "optimize", "special", "ndimage", "interpolate", "fft"):
    module = importlib.import_module(f"scipy.{name}")
    texts += [getattr(module, member).__doc__ or "" for member in module.__all__]
prose = [text.split("Examples")[0] for text in texts]

counter = CountVectorizer(
    token_pattern=r"\b[a-z]{4,}\b", stop_words="english", min_df=5, max_df=0.1
)
train = counter.fit_transform([text for number, text in enumerate(prose) if number % 10])
test = counter.transform(prose[::10])

key = jax.random.key(0)
fit = lda.fit(
    key,
    train,
    num_topics=10,
    sweeps=100 if options.quick else 1000,
    vocabulary=counter.get_feature_names_out(),
    learn_alpha=True,
    learn_eta=True,
    chains=2,
)

print(f"{fit}. Held-out perplexity: {fit.perplexity(key, test):.0f}.")
print("topic  coherence  agreement  top words")
rows = zip(fit.coherence(train), fit.agreement, fit.top_words(6), strict=True)
for topic, (coherence, agreement, words) in enumerate(rows):
    print(f"{topic:5}  {coherence:9.2f}  {agreement:9.2f}  {' '.join(words)}")

question = "design a digital filter with a cutoff frequency and little ripple in the passband"
shares = fit.transform(key, [question.split()])[0]
print(f'"{question}" is {shares.max():.0%} topic {shares.argmax()}.')

options.out.mkdir(parents=True, exist_ok=True)
fit.plot().savefig(options.out / "lda_topics.png")
