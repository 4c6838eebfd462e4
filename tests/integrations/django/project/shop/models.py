from django.db import models


class NewJob(models.Model):
    item = models.TextField()
