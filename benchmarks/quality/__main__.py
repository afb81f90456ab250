"""Print the tables of docs/quality.md. The peers take about half an hour the first time."""

import argparse
import warnings

from benchmarks.quality import batches, clusters, group_tests, maps, naming, selection

PARTS = {
    "clusters": clusters.print_cluster_scores,
    "stability": clusters.print_stability,
    "giants": clusters.print_largest_clusters,
    "blobs": clusters.print_blob_counts,
    "rare": clusters.print_rare_groups,
    "maps": maps.print_map_scores,
    "whole-maps": maps.print_whole_set_scores,
    "pictures": maps.draw_pictures,
    "lineages": clusters.print_lineage_scores,
    "batches": batches.print_batch_scores,
    "batch-tests": batches.print_false_discovery_rates,
    "labels": naming.print_label_scores,
    "omitted-labels": naming.print_omitted_populations,
    "marker-tables": naming.print_marker_table_scores,
    "groups": group_tests.print_group_tests,
    "selection": selection.print_cross_validation,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    warnings.simplefilter("ignore", FutureWarning)
    for name in parser.parse_args().parts or PARTS:
        print(f"\n### {name}")
        PARTS[name]()


if __name__ == "__main__":
    main()
