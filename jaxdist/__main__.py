from jaxdist._cli.main import main

raise SystemExit(main())
