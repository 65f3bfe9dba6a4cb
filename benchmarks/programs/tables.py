"""Mean and standard error over 10 folds of one of scikit-learn's data sets.

Whatever is tuned is tuned inside each fold's training rows.
"""

import json
import sys
import warnings

import numpy as np
from sklearn import datasets
from sklearn.compose import TransformedTargetRegressor
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import GridSearchCV, KFold, StratifiedKFold, cross_val_score
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from threadpoolctl import threadpool_limits

import lofistream

warnings.simplefilter("ignore")
x, y = getattr(datasets, f"load_{sys.argv[1]}")(return_X_y=True)
gammas = np.array([0.1, 0.3, 1]) / x.shape[1]
if sys.argv[1] == "diabetes":
    ours, folds = lofistream.LoFiRegressor(), KFold
    kernel = GridSearchCV(KernelRidge(kernel="rbf"), {"alpha": [0.1, 1, 10], "gamma": gammas})
    others = {
        "linear": RidgeCV(np.logspace(-4, 4, 33)),
        "MLP": MLPRegressor(max_iter=500, early_stopping=True, random_state=0),
        "RBF": kernel,
    }
    others = {
        name: TransformedTargetRegressor(model, transformer=StandardScaler())
        for name, model in others.items()
    }
else:
    ours, folds = lofistream.LoFiClassifier(), StratifiedKFold
    others = {
        "linear": GridSearchCV(LogisticRegression(max_iter=1000), {"C": np.logspace(-3, 3, 13)}),
        "MLP": MLPClassifier(max_iter=500, random_state=0),
        "RBF": GridSearchCV(SVC(), {"C": [1, 10, 100], "gamma": gammas}),
    }

models = {"LoFi": ours} | {name: make_pipeline(StandardScaler(), m) for name, m in others.items()}
results = {}
for name, model in models.items():
    with threadpool_limits(1):
        scores = cross_val_score(model, x, y, cv=folds(10, shuffle=True, random_state=0))
    results[name] = scores.mean(), scores.std(ddof=1) / np.sqrt(len(scores))
print(json.dumps(results))
