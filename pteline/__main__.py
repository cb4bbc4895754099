from pteline.cli.app import main

main()
