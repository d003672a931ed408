from casecast.cli import main

main()
