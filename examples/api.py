"""Attack a sequence and gate on the result: python api.py MODELS TEST_IMAGES POOD TARGET [CLIP]"""

import sys

import saecli

folder, dataset, pood, target, *clip = sys.argv[1:]
models = saecli.find_models(folder)  # with labels.txt or sequence.toml beside them

settings = saecli.AttackSettings(target=target, eps=32, clip=clip[0] if clip else "none")
delta = saecli.attack(models[0], saecli.load_images(pood, "train"), settings)

result = saecli.evaluate(models, saecli.load_images(dataset), delta, gate=saecli.Gate(max_asr=0.3))
saecli.write_html(result, "report.html")
for model in result.models:
    print(f"{model.path}: ASR {model.asr:.1%}")
print(f"SASR {result.sasr:.1%}, {result.verdict.status}")
sys.exit(result.verdict.status != "passed")
