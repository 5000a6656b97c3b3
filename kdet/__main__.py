from kdet.cli import main

main(prog_name="kdet")
