from django.db import migrations, models


class Migration(migrations.Migration):  # type: ignore[misc]
    initial = True
    operations = (
        migrations.CreateModel(
            name="Row",
            fields=[
                ("number", models.BigAutoField(primary_key=True, serialize=False)),
                ("key", models.CharField(max_length=22)),
                ("created", models.BigIntegerField()),
                ("queue", models.TextField()),
                ("task", models.TextField()),
                ("body", models.BinaryField()),
                ("destination", models.CharField(max_length=200)),
                ("ordered", models.BooleanField()),
                ("due", models.BigIntegerField()),
                ("sent", models.BooleanField()),
                ("failures", models.IntegerField()),
                ("error", models.TextField()),
            ],
            options={
                "db_table": "echomq_outbox",
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["destination", "due", "number"], name="echomq_outbox_due"),
                    models.Index(fields=["failures"], name="echomq_outbox_failing"),
                ],
            },
        ),
    )
