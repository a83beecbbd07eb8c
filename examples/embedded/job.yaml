name: read
launcher: shell
run: echo "$MUSTER_NODE would read $DATASET"
