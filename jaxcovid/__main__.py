from jaxcovid.cli import main

main()
