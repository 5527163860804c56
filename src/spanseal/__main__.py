from spanseal.cli.main import main

main(prog_name="spanseal")
