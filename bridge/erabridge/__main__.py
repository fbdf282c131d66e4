from erabridge.cli.main import main

main()
