from modspec.commands.cli import main

raise SystemExit(main())
