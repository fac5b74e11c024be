"""`folio-rl report`: tables and figures from the files of finished runs."""
