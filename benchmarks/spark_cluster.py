"""50M rows on a standalone Spark cluster of two executors, with a 1 GB driver, against DuckDB's shards.

python benchmarks/spark_cluster.py
"""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pyspark
from harness import digests, measure, save_config

from distrec.synthetic import Ratings, write_log

MASTER = "spark://127.0.0.1:7077"


@contextlib.contextmanager
def daemon(kind, *arguments):
    command = [Path(pyspark.__file__).with_name("bin") / "spark-class", f"org.apache.spark.deploy.{kind}"]
    environment = os.environ | {"SPARK_LOCAL_IP": "127.0.0.1"}
    with subprocess.Popen(
        [*command, "--host", "127.0.0.1", *arguments], env=environment, stderr=subprocess.DEVNULL
    ) as java:
        try:
            yield
        finally:
            java.terminate()


def main():
    os.environ["PYSPARK_PYTHON"] = sys.executable
    config = write_log(Ratings(), Path("log").absolute(), 50_000_000)
    config["data"]["spark"] = {
        "spark.master": MASTER,
        "spark.driver.memory": "1g",
        "spark.executor.memory": "4g",
    }
    file = save_config("run", config)
    print("| Engine | Seconds | The command's largest process, GB |\n|---|---|---|")
    worker = "worker.Worker", "--cores", "1", "--memory", "4g", "--work-dir"
    with daemon("master.Master"), daemon(*worker, "first", MASTER), daemon(*worker, "second", MASTER):
        for engine in ("spark", "duckdb"):
            usage = measure("prepare", file, f"data.engine={engine}", f"data.cache={engine}")
            print(f"| {engine} | {usage.seconds:.0f} | {max(usage.by_process.values()):.1f} |", flush=True)
    executors = len([*Path("first").glob("app-*/*"), *Path("second").glob("app-*/*")])
    spark, duckdb = digests("spark"), digests("duckdb")
    print(f"{executors} executors; {len(spark)} files; the same bytes: {spark == duckdb}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
        main()
