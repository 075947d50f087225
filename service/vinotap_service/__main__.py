from vinotap_service.cli.main import main

main()
